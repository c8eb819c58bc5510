from parity.training.entry import main

if __name__ == "__main__":
    main("accelerate_impl")
