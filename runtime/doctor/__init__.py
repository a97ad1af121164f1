"""Says what this machine can run, and checks a bundle on it: python -m runtime.doctor [DIR]"""
