version: 1
memory: 1G
