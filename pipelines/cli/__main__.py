from shardline.pipelines.cli.main import main

main()
