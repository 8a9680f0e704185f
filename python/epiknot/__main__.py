from epiknot.cli import main

main(prog_name="epiknot")
