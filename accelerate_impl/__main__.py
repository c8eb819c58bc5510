from parity.training.command_line import main

if __name__ == "__main__":
    main("accelerate_impl")
