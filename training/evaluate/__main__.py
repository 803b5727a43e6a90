from training.core.options import run
from training.evaluate.command import main

run(main)
