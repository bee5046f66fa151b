from disagg_cli.main import app

app(prog_name="disagg")
