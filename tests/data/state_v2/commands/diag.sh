#!/bin/sh
echo "rank $1" >> ran
