from training.abide.command import main
from training.core.options import run

run(main)
