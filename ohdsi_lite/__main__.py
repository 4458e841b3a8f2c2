from ohdsi_lite.cli.main import main

main()
