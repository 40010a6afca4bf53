# A-LoL on FaithDial, for a CPU.
extends: wow-small
task: faithdial
