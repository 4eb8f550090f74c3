from specserve.cli import main

main()
