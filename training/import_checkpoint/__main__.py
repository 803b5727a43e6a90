from cortexserve.commandline import run
from training.import_checkpoint.command import main

run(main)
