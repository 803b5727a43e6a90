from cortexserve.commandline import run
from training.falcon.command import main

run(main)
