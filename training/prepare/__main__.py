from cortexserve.commandline import run
from training.prepare.command import main

run(main)
