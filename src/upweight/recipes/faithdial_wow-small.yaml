# A-LoL on FaithDial and Wizard of Wikipedia together, for a CPU.
extends: wow-small
task: faithdial_wow
