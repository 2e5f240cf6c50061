#!/bin/sh
# Stands in for JAX-Toolbox's training scripts. Rank 0 leaves the events that the test prepared for
# this case or, failing that, for this script. A case with a crash log prints it and fails.
output=$2
if cat "$RIG/training/${output##*/}.crash" 2>/dev/null; then exit 1; fi
events=$RIG/training/${output##*/}
[ -d "$events" ] || events=$RIG/training/${0##*/}
[ "$SLURM_PROCID" != 0 ] || cp -r "$events/." "$output"
