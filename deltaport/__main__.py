from deltaport.command import main

main()
