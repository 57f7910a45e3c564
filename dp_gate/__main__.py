from dp_gate.cli import main

main()
