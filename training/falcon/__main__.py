from training.core.options import run
from training.falcon.command import main

run(main)
