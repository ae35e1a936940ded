from cilbench.cli.main import main

main()
