#!/bin/sh
if [ -f ./local.sh ]; then . ./local.sh; fi
echo post $1 $PDY $UNSET >> ran
