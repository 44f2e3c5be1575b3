from graphfence.cli.app import main

main()
