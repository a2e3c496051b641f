from megaflow.cli import main

raise SystemExit(main())
