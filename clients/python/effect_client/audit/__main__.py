from effect_client.audit.command import main

raise SystemExit(main())
