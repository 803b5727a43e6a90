"""What every fit needs: splits of subjects, site offsets, principal components and the ridge."""
