RES=low
