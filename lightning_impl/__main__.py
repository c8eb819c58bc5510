from parity.training.entry import main

if __name__ == "__main__":
    main("lightning_impl")
