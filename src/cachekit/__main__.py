from cachekit._tools.cli import main

main(prog_name="cachekit")
