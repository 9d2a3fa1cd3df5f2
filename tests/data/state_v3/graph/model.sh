#!/bin/sh
[ "$PMI_RANK" != 0 ] || echo $1 >> ran
[ $1 != late_mpi ] || [ -e open ]
