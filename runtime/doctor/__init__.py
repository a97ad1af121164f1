"""Says what this machine can run, and checks a bundle on it: deltaport doctor [DIR]"""
