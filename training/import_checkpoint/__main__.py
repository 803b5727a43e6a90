from training.core.options import run
from training.import_checkpoint.command import main

run(main)
