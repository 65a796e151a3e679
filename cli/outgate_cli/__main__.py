from outgate_cli.main import main

main()
