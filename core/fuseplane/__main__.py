from fuseplane.cli import main

raise SystemExit(main())
