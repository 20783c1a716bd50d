-- The database's lc_monetary and time zone: what a new session gets whose role and client set neither. Where only the
-- server's configuration sets one and this session overrides it, it cannot be known, and is NULL.
SELECT coalesce(
    (SELECT substr(entry, length(name) + 2) FROM pg_db_role_setting, unnest(setconfig) entry
      WHERE setrole = 0 AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        AND starts_with(entry, name || '=')
      ORDER BY setdatabase DESC LIMIT 1),
    CASE WHEN source IN ('default', 'environment variable', 'configuration file', 'command line') THEN setting END)
FROM pg_settings WHERE name IN ('lc_monetary', 'TimeZone') ORDER BY name = 'TimeZone'
