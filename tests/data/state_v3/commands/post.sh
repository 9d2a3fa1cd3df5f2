#!/bin/sh
echo $1 $PDY >> ran
