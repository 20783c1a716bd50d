<clickhouse>
    <!-- The engine's built-in database gives tables no UUID. Renaming it frees `default` to be Atomic. -->
    <default_database>_embedded</default_database>
</clickhouse>
