from parity.training.command_line import main

if __name__ == "__main__":
    main("parity.bare_ddp")
