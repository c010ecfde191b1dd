"""An actor's constructor raises, and Ray says that the actor died.

link: https://github.com/ray-project/ray/issues/18586
kind: exception
says: raised KeyError: 'env'
runtime: ray
needs: soak
"""

import ray


@ray.remote
class Simulator:
    def __init__(self, config):
        self.name = config["env"]

    def run(self):
        return self.name


ray.get(Simulator.remote({}).run.remote())
