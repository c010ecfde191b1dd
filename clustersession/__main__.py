"""python -m clustersession"""

from clustersession.cli.main import main

main()
