-- What both databases have before the first step. `private` holds only types, and only the application may use it.
CREATE SCHEMA "Other Schema";
CREATE SCHEMA private;
GRANT USAGE ON SCHEMA "Other Schema" TO PUBLIC;
GRANT USAGE, CREATE ON SCHEMA public, "Other Schema", private TO {owner};
GRANT USAGE ON SCHEMA private TO {writer};
ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO {writer};
ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT USAGE ON SEQUENCES TO {writer};
CREATE TABLE public.bystander (id bigint PRIMARY KEY);
ALTER TABLE public.bystander OWNER TO {owner};
