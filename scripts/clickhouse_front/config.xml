<clickhouse>
    <!-- The engine's built-in database gives tables no UUID. Renaming it frees `default` to be Atomic. -->
    <default_database>_embedded</default_database>
    <!-- For the benchmark's peer, whose consumers do not leave their group when their table is dropped. -->
    <kafka>
        <consumer>
            <session_timeout_ms>6000</session_timeout_ms>
            <heartbeat_interval_ms>1000</heartbeat_interval_ms>
        </consumer>
    </kafka>
</clickhouse>
