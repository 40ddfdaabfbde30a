from sojourn_server.cli import main

main()
