# A-LoL on FaithDial and Wizard of Wikipedia together, as published.
extends: faithdial
task: faithdial_wow
