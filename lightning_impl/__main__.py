from parity.training.command_line import main

if __name__ == "__main__":
    main("lightning_impl")
