from cortexserve.commandline import run
from training.abide.command import main

run(main)
