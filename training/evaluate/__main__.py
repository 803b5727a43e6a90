from cortexserve.commandline import run
from training.evaluate.command import main

run(main)
