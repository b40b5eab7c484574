from treadle.cli.commands import main

main()
