from tokenmill.cli.main import main

raise SystemExit(main())
