from training.core.options import run
from training.prepare.command import main

run(main)
