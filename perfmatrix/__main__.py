from perfmatrix.cli import main

main()
