"""python -m clustersession"""

from clustersession.frontends.cli.main import main

main()
