from cambium.cli.main import main

main()
