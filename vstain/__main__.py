from vstain.cli import main

main()
