# A Rails application's Active Record, which migrates its schema, works, and prints all that it sees.
# Usage: ruby shop.rb DATABASE_URL ISOLATION migrate|work
require "active_record"

url, isolation, action = ARGV
ActiveRecord::Base.establish_connection(url)
ActiveRecord::Migration.verbose = false
connection = ActiveRecord::Base.connection
connection.execute("SET client_min_messages = notice")
connection.raw_connection.set_notice_processor { |notice| puts notice }

class CreateShop < ActiveRecord::Migration[6.1]
  def change
    create_table(:shop_customer, id: :uuid) { |t| t.string :email, limit: 50, index: { unique: true }; t.text :fax }
    create_table :shop_order, id: :integer do |t|
      t.references :customer, type: :uuid, foreign_key: { to_table: :shop_customer, on_delete: :cascade }
      t.integer :total, null: false
      t.text :note
    end
  end
end

class GrowShop < ActiveRecord::Migration[6.1]
  def change
    change_column :shop_order, :id, :bigint
    rename_column :shop_order, :note, :remark
    add_column :shop_order, :lock_version, :integer, default: 0, null: false
    change_column :shop_customer, :email, :string, limit: 200
    remove_column :shop_customer, :fax
  end
end

class IndexTotals < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def change
    add_index :shop_order, :total, algorithm: :concurrently
  end
end

class Customer < ActiveRecord::Base
  self.table_name = "shop_customer"
end

class Order < ActiveRecord::Base
  self.table_name = "shop_order"
end

if action == "migrate"
  known = ENV["SHOP_RELEASE"] == "2" ? [CreateShop, GrowShop, IndexTotals] : [CreateShop]
  migrations = known.each_with_index.map { |migration, n| migration.new(migration.name, n + 1) }
  p ActiveRecord::Migrator.new(:up, migrations, ActiveRecord::SchemaMigration).migrate.map(&:name)
  exit
end

first = Customer.count * 100 + Order.count
ann, bob = [1, 2].map { |n| Customer.create!(id: format("%032x", first + n), email: "#{first + n}@example.com") }
p Order.insert_all([ann, bob].product([1, 2]).map { |who, n| { customer_id: who.id, total: n } }).rows
Order.transaction(isolation: isolation.tr(" ", "_").to_sym) do
  order = Order.create!(customer_id: ann.id, total: 7)
  p [order.id, connection.select_value("SELECT lastval()")]
  begin
    Order.transaction(requires_new: true) { Order.update_all(total: 0) && Customer.create!(email: ann.email) }
  rescue ActiveRecord::RecordNotUnique => error
    puts error
  end
  order.with_lock { order.update!(total: 8) }
  p Order.upsert({ id: order.id, customer_id: ann.id, total: 9 }).rows
end
p Customer.where(id: bob.id).delete_all
# As loading fixtures does. It disables every trigger, and enables it again.
connection.disable_referential_integrity { p Order.where(total: 1).update_all(total: 11) }
p Order.order(:id).map(&:attributes), connection.tables.sort
ActiveRecord::SchemaDumper.dump(connection, $stdout)
