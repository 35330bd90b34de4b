from atf.cli import main

main(prog_name="atf")
