from upweight.cli.app import main

main()
